"""Back ends run a model. Models are written against `ops`, and the engine calls `step`."""
