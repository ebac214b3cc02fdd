"""What training and serving share: a language model's shape, and the kernels and traffic of its layers."""
