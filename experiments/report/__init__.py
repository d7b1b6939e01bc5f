"""Tables, plots and pages, and the report of a run."""
