"""Banking77 in waves of intents: GPM against five alternatives."""
