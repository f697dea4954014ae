"""Both methods on a pretrained model and real photographs. docs/photographs.md gives the method."""
