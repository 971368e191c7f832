"""What each family of models computes, and where its weights are, as plain data."""
