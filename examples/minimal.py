"""Trains a small classifier on "tpu". With "cuda" or "cpu" in its place, nothing else changes."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

device = "tpu"
torch.manual_seed(0)

# A point's class is its largest coordinate.
points = torch.randn(9216, 8)
labels = points.argmax(1)
training = TensorDataset(points[:8192], labels[:8192])
loader = DataLoader(training, batch_size=128, shuffle=True)

model = nn.Sequential(nn.Linear(8, 128), nn.GELU(), nn.Dropout(0.1), nn.Linear(128, 8)).to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=5)

for epoch in range(5):
    total = torch.zeros((), device=device)
    for x, y in loader:
        optimizer.zero_grad()
        with torch.autocast(device, dtype=torch.bfloat16):
            loss = nn.functional.cross_entropy(model(x.to(device)), y.to(device))
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        # A read would make the host wait, so the sum stays on the device until the epoch ends.
        total += loss.detach()
    schedule.step()
    print(f"epoch {epoch + 1}: loss {total.item() / len(loader):.3f}")

model.eval()
with torch.no_grad():
    guesses = model(points[8192:].to(device)).argmax(1).cpu()
print(f"accuracy {(guesses == labels[8192:]).float().mean():.3f}")
