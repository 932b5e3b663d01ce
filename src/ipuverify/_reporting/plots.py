def draw(report: object) -> dict[str, str]:
    return {}
