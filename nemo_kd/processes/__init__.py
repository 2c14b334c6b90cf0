"""Starting, watching and ending the ranks of a job, whatever they compute."""
