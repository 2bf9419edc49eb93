"""The contract suite: what every adapter must do, through the public interface alone."""
