"""From problems to words, tokens and packed rows."""
