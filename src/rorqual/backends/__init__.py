"""What runs a model: `ops` faces the models, `step` faces the engine."""
