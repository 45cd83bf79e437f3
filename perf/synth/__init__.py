"""The parts of `synth_model.py`: a module for each family's tensors and keys, and those that fill and encode them."""
