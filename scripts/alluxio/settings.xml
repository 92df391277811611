<?xml version="1.0" encoding="UTF-8"?>
<!-- Alluxio's POMs name further repositories. Central has everything, so leave the others alone. -->
<settings>
  <mirrors>
    <mirror>
      <id>nothing</id>
      <mirrorOf>*,!central</mirrorOf>
      <url>file:///nonexistent</url>
    </mirror>
  </mirrors>
</settings>
