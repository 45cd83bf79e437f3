"""The memory plan. It is arithmetic on what the layers declare, and is done before anything is allocated."""
