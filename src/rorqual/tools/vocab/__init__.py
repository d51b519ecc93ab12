"""`rorqual vocab`: what a deployment's traffic repeats, as drafts or as a new vocabulary."""
