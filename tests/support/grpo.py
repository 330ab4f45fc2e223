"""Settings for TRL's trainer, which two test modules use as their reference."""

from trl import GRPOConfig


def make_grpo_config(output_directory, batch_size, **settings):
    """Return a config for one batch in groups of four, on a CPU and in float32."""
    return GRPOConfig(
        output_dir=output_directory,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        per_device_train_batch_size=batch_size,
        num_generations=4,
        report_to="none",
        **settings,
    )
