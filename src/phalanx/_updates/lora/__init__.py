"""LoRA adapters as rows of their products, which alone mean anything."""
