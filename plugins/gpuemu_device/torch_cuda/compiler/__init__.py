"""What torch's compiler needs in order to compile for a GPU that is not there."""
