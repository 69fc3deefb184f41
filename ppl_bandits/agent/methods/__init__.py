"""The methods of `Agent`, in one base class for each subject."""
