"""A normalisation that the user states, where a model's own files do not."""

import pydantic

from dgpath import Backbone, InputError, option


class StatedColours(Backbone):
    rgb_mean: list[float] = option([], "R,G,B means, from 0 to 1, in place of the model's own")
    rgb_std: list[pydantic.PositiveFloat] = option([], "R,G,B standard deviations, with rgb_mean")

    def check_options(self) -> None:
        if (len(self.rgb_mean), len(self.rgb_std)) not in ((0, 0), (3, 3)):
            raise InputError(f"Give {self.name}.rgb_mean and {self.name}.rgb_std together, each as R,G,B.")

    def set_colours(self, model: str, mean: list[float] | None, std: list[float] | None) -> None:
        """Take the user's normalisation or else the model's, and never a default."""
        mean, std = self.rgb_mean or mean, self.rgb_std or std
        if not (mean and std):
            raise InputError(
                f"The files of {model} do not say how its input is normalised. Give its model card's values: "
                f"--set {self.name}.rgb_mean=R,G,B --set {self.name}.rgb_std=R,G,B."
            )
        self.mean, self.std = tuple(mean), tuple(std)
