"""Training jobs on SageMaker, whose nodes share no disk with the flow or with each other."""
