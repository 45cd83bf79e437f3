"""What each ggml type means: its codebook, its layout in VRAM and its Triton decoder."""
