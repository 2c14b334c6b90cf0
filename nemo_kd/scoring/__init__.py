"""Whether answers are right: the built-in scores, a user's own function, and how sure a mean of scores is."""
