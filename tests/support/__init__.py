from .patching import pass_device_patches_on

pass_device_patches_on()
