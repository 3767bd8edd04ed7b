"""Images and labels: readers, corruptions and downloads."""
