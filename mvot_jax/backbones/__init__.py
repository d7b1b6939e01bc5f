"""The families of transformer weights: trained here from scratch, or Chameleon's."""
