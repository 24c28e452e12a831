"""How a model is told that it can't have `attn_implementation="tiles"`."""


def refusal(what: str) -> NotImplementedError:
    return NotImplementedError(
        f'attn_implementation="tiles" does not support {what}. Load the model with '
        'attn_implementation="eager" and use torch.compile(model, backend="tiles") instead.'
    )
