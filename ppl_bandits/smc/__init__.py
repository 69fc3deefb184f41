"""Sequential Monte Carlo on the host: the weights, tempering and moves of pools of chains."""
