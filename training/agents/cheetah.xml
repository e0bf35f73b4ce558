<!-- A drawing of dm_control's cheetah: its lengths, shapes and joint ranges, with the soft-contact
     defaults of MuJoCo. Density, springs, dampers, rotors, gears and friction are round guesses,
     the same for every joint, and are learned. -->
<mujoco>
  <option timestep="0.01"/>
  <default>
    <geom type="capsule" density="1000" friction="1"/>
    <joint axis="0 1 0"/>
    <default class="leg"><joint stiffness="100" damping="2" armature="0.03"/></default>
    <motor gear="50" ctrlrange="-1 1"/>
  </default>
  <worldbody>
    <geom type="plane" size="0 0 1"/>
    <body pos="0 0 0.7">
      <joint name="rootx" type="slide" axis="1 0 0"/>
      <joint name="rootz" type="slide" axis="0 0 1"/>
      <joint name="rooty"/>
      <geom size="0.046 0.5" euler="0 90 0"/>
      <geom size="0.046 0.15" euler="0 50 0" pos="0.6 0 0.1"/>
      <body pos="-0.5 0 0" childclass="leg">
        <joint name="bthigh" range="-30 60"/>
        <geom size="0.046 0.145" euler="0 142 0" pos="0.1 0 -0.13"/>
        <body pos="0.16 0 -0.25">
          <joint name="bshin" range="-50 50"/>
          <geom size="0.046 0.15" euler="0 64 0" pos="-0.14 0 -0.07"/>
          <body pos="-0.28 0 -0.14">
            <joint name="bfoot" range="-230 50"/>
            <geom size="0.046 0.094" euler="0 -15 0" pos="0.03 0 -0.097"/>
          </body>
        </body>
      </body>
      <body pos="0.5 0 0" childclass="leg">
        <joint name="fthigh" range="-57 0.4"/>
        <geom size="0.046 0.133" euler="0 30 0" pos="-0.07 0 -0.12"/>
        <body pos="-0.14 0 -0.24">
          <joint name="fshin" range="-70 50"/>
          <geom size="0.046 0.106" euler="0 -34 0" pos="0.065 0 -0.09"/>
          <body pos="0.13 0 -0.18">
            <joint name="ffoot" range="-28 28"/>
            <geom size="0.046 0.07" euler="0 -34 0" pos="0.045 0 -0.07"/>
          </body>
        </body>
      </body>
    </body>
  </worldbody>
  <actuator>
    <motor joint="bthigh"/><motor joint="bshin"/><motor joint="bfoot"/>
    <motor joint="fthigh"/><motor joint="fshin"/><motor joint="ffoot"/>
  </actuator>
</mujoco>
