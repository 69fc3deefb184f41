"""A look at the default sampler's state."""


def stack_of(agent):
    return agent._now.bandit.posteriors.stack


def pool_of(agent, posterior=0):
    return stack_of(agent).pool(posterior)
