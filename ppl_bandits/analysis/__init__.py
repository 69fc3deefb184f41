"""What can be learnt from a log of decisions that have already been made."""
