"""The masses of MuJoCo 2.1.0, on which D4RL was recorded, in today's MuJoCo."""

import mujoco
from gymnasium.envs.mujoco import MujocoEnv


def restore_capsule_masses(spec: mujoco.MjSpec) -> None:
    """Give each capsule the mass and inertia of a cylinder of its radius r and its length + r."""
    # Resolves the several ways in which XML can state a pose and a length.
    compiled = spec.compile()
    capsules = [
        (geom, compiled.geom(geom.id))
        for geom in spec.geoms
        if geom.type == mujoco.mjtGeom.mjGEOM_CAPSULE
    ]
    for capsule, geom in capsules:
        radius, half_length = geom.size[:2]
        capsule.parent.add_geom(
            type=mujoco.mjtGeom.mjGEOM_CYLINDER,
            size=[radius, half_length + radius / 2, 0],
            pos=geom.pos,
            quat=geom.quat,
            density=capsule.density,
            contype=0,
            conaffinity=0,
            rgba=[0, 0, 0, 0],
        )
        capsule.density = 0


class D4RLPhysics(MujocoEnv):
    """Mixed into one of Gymnasium's MuJoCo environments, corrects its model as it is loaded."""

    def edit_model(self, spec: mujoco.MjSpec) -> None:
        """A task's own changes to the model."""

    def _initialize_simulation(self) -> tuple[mujoco.MjModel, mujoco.MjData]:
        spec = mujoco.MjSpec.from_file(self.fullpath)
        self.edit_model(spec)
        restore_capsule_masses(spec)
        model = spec.compile()
        screen = model.vis.global_
        screen.offwidth = max(screen.offwidth, self.width)
        screen.offheight = max(screen.offheight, self.height)
        return model, mujoco.MjData(model)
