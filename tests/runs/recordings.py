from internal.saved import ExperienceWriter, StoredExperience
from training.learners.streams import LAYOUT


def record(root_dir, chunks, layout=LAYOUT):
    """Stores rows as a run would, with a segment for each chunk."""
    root_dir.mkdir(exist_ok=True)
    for rows in chunks:
        writer = ExperienceWriter(StoredExperience(root_dir), layout, 10**9)
        writer.add(rows, 0)
        writer.close()
    return root_dir
