"""Running a model: its memory, the prompt path, the decode step and sampling."""
