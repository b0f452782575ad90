"""What each argument means. A key such as "RMSprop.alpha" holds for that rule alone."""

# Keras's and optax's words for a setting, and for which of its numbers.
SPELLINGS: dict[str, tuple[str, int | None]] = {
    "learning_rate": ("lr", None),
    "epsilon": ("eps", None),
    "rho": ("alpha", None),
    "decay": ("alpha", None),
    "initial_scale": ("initial_accumulator_value", None),
    "bias_correction_mu": ("correct_mean", None),
    "bias_correction_nu": ("correct_square", None),
    "beta_1": ("betas", 0),
    "beta_2": ("betas", 1),
    "b1": ("betas", 0),
    "b2": ("betas", 1),
}

UNDESCRIBED = "A setting of this rule: see the equations."

DESCRIPTIONS = {
    # Settings of rules.
    "weight_decay": "The strength of weight decay.",
    "decoupled_weight_decay": "True shrinks the weight by 1 - lr * weight_decay. False adds weight_decay * p to g.",
    "maximize": "Negates the gradient, to go uphill.",
    "betas": "The decay rates of the moving averages, beta1 and beta2.",
    "betas[0]": "The decay rate of the gradient's moving average, beta1 in the equations.",
    "betas[1]": "The decay rate of the gradient's moving size, beta2 in the equations.",
    "eps": "Keeps the denominator away from zero.",
    "momentum": "The share of the velocity that is kept at each update. With 0, none is stored.",
    "nesterov": "Looks one update ahead along the momentum.",
    "amsgrad": "Divides by the largest second moment so far.",
    "initial_accumulator_value": "The first value of the accumulated squares.",
    "momentum_decay": "How fast the momentum rises from half of beta1 towards beta1.",
    "SGD.dampening": "The share of the gradient that is kept out of the velocity, from the second update on.",
    "Adagrad.lr_decay": "Divides the learning rate by 1 + (t - 1) * lr_decay.",
    "RMSprop.alpha": "The decay rate of the moving averages.",
    "RMSprop.centered": "Divides by the gradient's standard deviation, in place of its root mean square.",
    "Lamb.bias_correction": "Corrects the moving averages for starting at zero.",
    "Lamb.grad_averaging": "False adds the whole gradient to the first moment, in place of 1 - beta1 of it.",
    "Lamb.trust_clip": "Keeps the ratio of the two norms at 1 or below.",
    "Lamb.always_adapt": "False leaves Adam's step as it is for a tensor without weight decay.",
    "Muon.momentum": "The decay rate of the gradient's moving average.",
    "Muon.ns_coefficients": "a, b and c in each Newton-Schulz iteration, X = (a + b R + c R @ R) @ X with R = X @ X.T.",
    "Muon.ns_steps": "The number of those iterations.",
    "Muon.adjust_lr_fn": "Scales the rate by the matrix's shape. None or 'original' does so by the root of outputs "
    "over inputs, and 'match_rms_adamw' gives steps of the size of AdamW's.",
    "Muon.rms_rate": "With 'match_rms_adamw', the root mean square of a step at a rate of 1.",
    "Muon.momentum_form": "Whether the momentum is a 'sum', an 'average', or an average 'corrected' for its start.",
    "Muon.outputs_first": "Whether a weight's rows are its outputs, as in torch.",
    "Muon.allows_bfloat16": "Whether the iterations run in bfloat16, where the hardware multiplies that faster.",
    # Settings in which conventions differ.
    "eps_at": "Where eps enters the denominator, such as 'inside' or 'outside' the root.",
    "eps_root": "A second constant, added under the root.",
    "correct_mean": "Corrects the first moment for starting at zero.",
    "correct_square": "Corrects the second moment for starting at zero.",
    "correct_before_maximum": "With amsgrad, corrects the second moment before taking the maximum.",
    "correct_ahead": "Without the momentum schedule, corrects the first moment as at the next update.",
    "momentum_schedule": "Raises the momentum over time, at the pace of momentum_decay.",
    "SGD.lr_in_velocity": "Keeps the learning rate inside the velocity, which matters under a schedule.",
    "RMSprop.velocity": "Whether the velocity is 'plain', or holds the rate as 'lr' or 'negative_lr'.",
    "RMSprop.bias_correction": "Corrects the moving averages for starting at zero.",
    # steprule's options.
    "convention": "Whose equations, form of weight decay and defaults to follow. An argument that you give wins.",
    "state_dtype": "How state is stored: 'float32', 'bfloat16', or 'int8' in blocks. None, the default, gives the "
    "weight's dtype, and float32 for 16-bit weights.",
    "max_grad_norm": "Scales the gradients down so that their norm over all groups is at most this. A step whose norm "
    "is not finite is skipped, and counted in skipped_steps. Off by default.",
    "max_grad_value": "Clips each element of the gradient to this size, after any clipping by norm. Off by default.",
    "norm_group": "A torch process group over which max_grad_norm's norm is summed, for ranks that hold different "
    "plain tensors, such as the stages of a pipeline. None by default.",
    "accumulate": "Updates at every k-th call of step, with the mean of those k gradients. flush() applies a window "
    "that is not full. The default is 1.",
    "lazy": "With a sparse gradient, updates only the rows that it holds, as SparseAdam does. Off by default.",
    "step_in_backward": "Updates each parameter during backward, as its gradient arrives, and frees that gradient. "
    "Call step() after each backward. Off by default.",
    # torch's modes.
    "foreach": "Accepted as in torch.optim. It changes nothing.",
    "fused": "True folds GradScaler's unscaling into the step; otherwise the scaler unscales by itself, as for "
    "torch.optim. The fused kernels run either way.",
    "capturable": "Lets a CUDA graph capture the step.",
    "differentiable": "Lets autograd record the step, which then runs on torch's own operations.",
    # optax's own.
    "mask": "A tree of booleans, or a function from the parameters to one. Only the True leaves get weight decay.",
    "mu_dtype": "The dtype in which the first moment is stored.",
    "accumulator_dtype": "The dtype in which the velocity is stored.",
    "eps_in_sqrt": "Whether eps is added under the root or to it. None follows the convention.",
    # Keras's own.
    "clipnorm": "Clips each variable's gradient to this norm.",
    "clipvalue": "Clips each element of the gradient to this size.",
    "global_clipnorm": "Clips the gradients so that their norm over all variables is at most this.",
    "use_ema": "Keeps a moving average of the weights, which replaces them at the end of fit.",
    "ema_momentum": "The decay rate of that average. The default is 0.99.",
    "ema_overwrite_frequency": "Replaces the weights by that average after every so many updates.",
    "loss_scale_factor": "Multiplies the loss by this and divides the gradients by it, against underflow.",
    "gradient_accumulation_steps": "Updates once in so many steps, with the mean of their gradients.",
    "name": "The optimizer's name, which prefixes those of its variables.",
}
