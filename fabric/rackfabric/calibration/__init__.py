"""Compare the model's predictions with measurements of real clusters, and fit the model to them."""
