"""Many engines behind one `Service`. All but `policies` need the extra `fleet`."""
