"""What learners and heads share: tasks, networks, passes and levels."""
