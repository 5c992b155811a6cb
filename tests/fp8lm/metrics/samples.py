from megatron.fp8lm.metrics.reports import Figures, Health, StepReport

STEP = StepReport(
    iteration=10,
    consumed_samples=20,
    global_batch_size=2,
    learning_rate=3e-4,
    lm_loss=2.5,
    grad_norm=1.25,
    step_ms=125.0,
    tokens_per_s=512.0,
    peak_memory_bytes=3 * 2**20,
    wire_bytes_by_link={"gradient": 100, "pipeline": 23},
    tflops_per_gpu=420.0,
)
GOOD = Figures(31.5, 1e-4, 0.0)
HEALTH = Health(
    {
        "embedding.word_embeddings": {"weight": GOOD},
        "decoder.layers.0.mlp.linear_fc1": {"input": Figures(29.0, 0.0, 0.0), "weight_grad": Figures(12.0, 0.0, 0.0)},
        "decoder.layers.0.mlp.linear_fc2": {"input": Figures(30.0, 0.02, 0.0)},
    },
    {"pipeline": GOOD},
)
