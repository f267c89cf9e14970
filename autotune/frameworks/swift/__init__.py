"""ms-swift: its trainer, and its front end to Megatron."""
