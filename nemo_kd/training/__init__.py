"""The LightningModule, its teacher, the pipeline payload and the callbacks."""
