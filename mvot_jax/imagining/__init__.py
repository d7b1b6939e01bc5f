"""Ways to use a model as a world model: searches, voting, an environment and a closed loop."""
