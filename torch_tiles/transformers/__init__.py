"""`attn_implementation="tiles"` for Hugging Face transformers, without compiling."""


def register_with_transformers() -> None:
    """Make `attn_implementation="tiles"` available. Other names behave as before."""
    from torch_tiles.transformers.registration import register  # transformers is optional

    register()
