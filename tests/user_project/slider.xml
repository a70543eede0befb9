<mujoco>
  <option timestep="0.025"/>
  <worldbody>
    <light pos="0 0 3"/>
    <body>
      <joint name="x" type="slide" axis="1 0 0" damping="10"/>
      <geom type="sphere" size="0.2" mass="0.1" rgba="1 0 0 1"/>
    </body>
  </worldbody>
  <actuator><motor joint="x" gear="20" ctrlrange="-1 1"/></actuator>
</mujoco>
