"""What was decided for each kernel: the data, and its forms for people."""
