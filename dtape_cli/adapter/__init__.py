"""The core that the command and the API share: a method at work on one classifier."""
