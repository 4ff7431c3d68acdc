"""One wording for everything that the kernels cannot compute."""


def unsupported(what: str) -> NotImplementedError:
    return NotImplementedError(
        f'attn_implementation="fa_kernels" does not support {what}; '
        f'load the model with attn_implementation="eager" for that'
    )
