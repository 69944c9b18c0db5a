"""One decoder for the Llama family, and the text at its edges."""
