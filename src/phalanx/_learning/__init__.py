"""The model as a function, objectives, optimisers, local training and continual methods."""
