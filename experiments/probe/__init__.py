"""`mvot probe`: the mental-modelling paper's study, with the controls that it lacks."""
