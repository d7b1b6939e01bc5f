"""`mvot play`: a page on which to watch, steer and edit a model."""
