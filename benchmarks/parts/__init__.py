"""The parts of the method. Each measures one model, and gives the rows of its table."""
