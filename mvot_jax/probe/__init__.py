"""The mental-modelling probe: does a model keep a state when a problem arrives step by step?"""
