"""A fleet's processes: Ray places, restarts and lists the workers that a manager asks for."""
